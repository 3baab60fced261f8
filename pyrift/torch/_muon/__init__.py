"""Muon for torch: the rule, and the call that pairs it with AdamW."""
