"""Storage, registration and promotion of trained models in MLflow."""
