"""Large scenes, fitted in overlapping tiles and joined again."""
