"""Says whether devices hold what they should: judge.py decides, allowances.py says by how much, shards.py words it."""
