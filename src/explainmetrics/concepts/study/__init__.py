"""The TCAV study: its options, its evaluator, the test and the report."""
