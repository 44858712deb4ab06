"""The buffer of an epoch, the scheduler that locks it, the workers, and what drives them."""
