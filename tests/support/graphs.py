class Graph(dict):
    """An API workflow. Each method adds a node and returns the link to its first output."""

    def stock(self, class_type, **inputs):
        node_id = str(len(self) + 1)
        self[node_id] = {"class_type": class_type, "inputs": inputs}
        return [node_id, 0]

    def add(self, name, state_dict=None, **inputs):
        return self.stock(f"Weightloom{name}", **({"state_dict": state_dict} if state_dict else {}), **inputs)

    def load(self, name):
        return self.add("Load", checkpoint=name)
