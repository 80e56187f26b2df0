"""Running a model's convolutions on their winners. Nothing here imports pandas, click or rich."""
