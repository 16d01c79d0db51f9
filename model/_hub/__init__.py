"""Model folders and downloads, tokenizers, and Sentence Transformers' files."""
