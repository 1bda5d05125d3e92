"""Which of a store's tiles are in its bag: regions, the review, and rules that a model keeps."""
