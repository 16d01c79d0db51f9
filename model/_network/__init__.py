"""From token ids to a loss and back: batches, embeddings, the trunk, heads and losses."""
