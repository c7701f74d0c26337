"""One map over several handles. Calls that span shards are coroutines, which both classes run."""
