"""Images as uint8 tensors: reading, caching and augmentation."""
