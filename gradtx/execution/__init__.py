"""Steps a set of parameters, compiled or eagerly. It knows no param group."""
