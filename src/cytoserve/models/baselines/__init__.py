"""The baseline models that the papers compare against, and `auto`, an ensemble of them."""
