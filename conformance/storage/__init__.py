"""The versioned file formats, their typed records, and JUnit and Markdown output."""
