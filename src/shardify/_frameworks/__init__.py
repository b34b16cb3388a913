"""The parts of the public adapters for Lightning, scvi-tools and Hugging Face."""
