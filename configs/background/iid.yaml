# Independent pixels.
name: iid
