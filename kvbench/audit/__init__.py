"""`kvbench verify`: does reuse change this kernel's bits?"""
