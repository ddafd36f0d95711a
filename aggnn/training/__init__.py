"""Training: planning, fine-tuning, the detector and graph stages, the feature cache and calibration."""
