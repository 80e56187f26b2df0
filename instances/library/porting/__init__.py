"""Composable Kernel's instance strings, turned into config lines through the builder."""
