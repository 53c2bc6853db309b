"""The samples that guide quantizing, and those on which its loss is measured."""
