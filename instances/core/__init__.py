"""The contract that every instance meets, and the values that describe a kernel and a device."""
