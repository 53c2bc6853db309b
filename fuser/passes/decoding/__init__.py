"""The options that change how a decoder is driven: --shared-cache, --cache-type and --last-logits."""
