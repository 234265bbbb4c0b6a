"""Accounts, access rules, the cluster's CA and tickets."""
