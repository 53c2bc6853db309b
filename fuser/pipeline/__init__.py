"""One way through: DAG -> match -> fit to the target -> prove -> rewrite -> remove dead nodes."""
