"""Checks that devices hold the values and shards that they should.

judge.py makes the comparisons, allowances.py defines their tolerances, and shards.py writes the error messages.
"""
