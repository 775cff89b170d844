"""moeity beside its peers and the limits of the machine."""
