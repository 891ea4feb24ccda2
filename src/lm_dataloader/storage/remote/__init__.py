"""HTTP, S3, Google Cloud Storage and the Hugging Face Hub."""
