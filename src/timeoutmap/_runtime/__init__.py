"""The parts that every public class is built from: the lock, the bus, a driver, the lifecycle."""
