# The paper's settings. Its thresholds were set manually: pass yours with --set thresholds=CD4=1500,CD8=900.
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
