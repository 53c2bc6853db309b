"""The model as a DAG: its scopes, its constants and its regions."""
