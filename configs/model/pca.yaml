# Principal components, with a Gaussian copula over their correlations.
name: pca
