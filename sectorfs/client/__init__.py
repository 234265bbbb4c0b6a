"""The async client, through which every other part reaches Sector."""
