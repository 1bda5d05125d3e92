"""What lies behind a prediction: attention, evidence, their pictures, and the methods in words."""
