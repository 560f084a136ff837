"""Splitting data into sets, and finding samples that two sets share."""
