"""Speed and memory beside baselines. docs/performance.md describes each row."""
