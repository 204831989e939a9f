"""What commands write to their folders, and how a stopped one is continued."""
