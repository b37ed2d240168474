"""Find when a sentence happens in a video, and where in each frame."""
