# The paper's settings. For its ten folds, pass --folds 10.
alpha: -9
beta: 5
depth: 5
detection_cells: 100
detection_share: 1 # The limit is 100 cells regardless of sample size.
parent_share: 0.95
pruning: 0.97
overlap: 0.5
fdr: 0.05
phenotypes: 20
ridge_folds: 10
elimination_folds: 10
