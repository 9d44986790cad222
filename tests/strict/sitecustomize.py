"""What pytest.ini does for pytest's own process. Cases use what jax has deprecated on purpose."""

import warnings

for category in (DeprecationWarning, FutureWarning):  # Hypothesis's is a FutureWarning.
    warnings.filterwarnings("error", category=category, module=r"shardcheck(?!\.cases)")
