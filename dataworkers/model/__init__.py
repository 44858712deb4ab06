"""The model's side: coordinators, and nets that take their batches from a queue op."""
