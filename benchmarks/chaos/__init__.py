"""The chaos benchmark: a mixed workload under injected faults, with oracles that check the outcome from outside."""
