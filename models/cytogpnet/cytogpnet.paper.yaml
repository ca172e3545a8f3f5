# The authors' settings for cytometry. Pre-training takes about eight steps per training cell.
hidden: [16]
latent: 4
inducing_points: 100
length_scale: 0.1
pretraining_epochs: 1000
pretraining_cells: 128
pretraining_rate: 1.0e-6
epochs: 100
batch_cases: 10
batch_cells: 0
learning_rate: 1.0e-4
encoder_rate: 1.0e-4
