# Full-batch training. The paper tunes hidden, learning_rate and weight_decay: delete them to tune with --trials.
hidden: [64]
batch_cells: 0
steps: 500
learning_rate: 0.001
weight_decay: 0.001
equal_cells: false
