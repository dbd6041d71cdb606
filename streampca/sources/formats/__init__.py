"""A file for each format. Its own library says what is in it; the code here reads blocks fast."""
