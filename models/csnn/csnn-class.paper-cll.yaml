# The authors' published settings for their CLL cohort. Initialisation uses the top 5% of cells by density difference.
hidden: [8, 4, 2]
assumed_burden: 0.05
learning_rate: 0.000001
restarts: 1
density_cells: 5000
steps: 2000
link: linear
shift: 0
