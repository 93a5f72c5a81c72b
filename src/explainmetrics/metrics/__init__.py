"""The metric classes, which add state, distributed sync and plotting to the functional interface."""
