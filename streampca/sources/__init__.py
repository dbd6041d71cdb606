"""Whatever users bring, as blocks of rows."""
