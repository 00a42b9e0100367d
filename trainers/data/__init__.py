"""From cached cases to augmented batches on the training device."""
