# The authors' settings for cytometry, without those of the Gaussian process.
hidden: [16]
latent: 4
pretraining_epochs: 1000
pretraining_cells: 128
pretraining_rate: 1.0e-6
epochs: 100
batch_cases: 10
batch_cells: 0
learning_rate: 1.0e-4
encoder_rate: 1.0e-4
