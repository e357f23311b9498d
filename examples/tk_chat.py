"""A Tk chat client's contact list, with away and typing.

With the manual driver, callbacks run inside `sweep()`, on Tk's own thread, so they may touch
widgets. A script stands in for the network: Bob types, steps away, and then goes silent.
"""

import tkinter as tk

from timeoutmap import Presence

COLOURS = {"online": "#1a8f5a", "away": "#c98a0b", "offline": "#8a949c"}

root = tk.Tk()
root.title("Contacts")
chat = Presence(timeout=1.5, away_after=60, typing_for=0.5, driver="manual")
labels = {name: tk.Label(root, anchor="w", width=28, padx=12, pady=6) for name in ("ann", "bob")}


def show(name):
    status = chat.status(name)
    text = f"{name} is {'typing…' if name in chat.typists('direct') else status}"
    labels[name].configure(text=f"● {text}", foreground=COLOURS[status])
    return text


def repeat(milliseconds, action):
    action()
    root.after(milliseconds, repeat, milliseconds, action)


for name, label in labels.items():
    label.pack()
    show(name)

chat.subscribe(lambda event: print(show(event.user), flush=True))
repeat(50, chat.sweep)
repeat(500, lambda: chat.heartbeat("ann"))
root.after(300, chat.heartbeat, "bob")
root.after(600, chat.typing, "direct", "bob")
root.after(1600, lambda: chat.heartbeat("bob", away=True))
root.after(4500, root.destroy)
root.mainloop()
