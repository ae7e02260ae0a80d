"""Speed and memory beside baselines. README.md describes each row."""
