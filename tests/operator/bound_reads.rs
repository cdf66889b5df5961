//! No tenant can make a read of the operator's large.
