"""Two exchanges whose handles keep their routes: rows by expert, and compact rows."""
