"""General English text on which a run is held against its parent, to show what it has forgotten.

A language model wrote the passages for that purpose, so they are in nobody's training data. Nothing
here may change, since a parent and its run may be scored by different releases.
"""

PASSAGES = (
    (
        "The town council voted on Tuesday to close the old bridge to cars from the first of March."
        " Engineers had found cracks in two of its piers, and said that repairs would take at least"
        " eighteen months. Buses will be sent round by the ring road, which adds about ten minutes "
        "to the journey. Shopkeepers on the north bank fear that they will lose trade, and have "
        "asked for a cut in their rent. The mayor said that she understood their worry, but that no"
        " one could put a price on safety. A public meeting will be held at the library next week."
    ),
    (
        "Plants make their food from light, water and air. In the cells of a leaf, a green pigment "
        "called chlorophyll absorbs red and blue light and uses its energy to split water. The "
        "hydrogen is joined to carbon dioxide to make sugar, and the oxygen escapes through small "
        "pores on the underside of the leaf. On a hot, dry day those pores close to save water, and"
        " the whole process slows down. This is one reason why crops grow poorly in a drought even "
        "when the sun is shining."
    ),
    (
        "She had not meant to stay so late. By the time she locked the office the street was empty,"
        " and a thin rain had begun to fall. She stood for a moment under the awning, feeling in "
        "her coat for the letter, though she knew very well that it was there. Her brother had not "
        "written in six years. Why should he write now, and why to her rather than to their mother?"
        " A taxi slowed at the corner. She let it go, turned up her collar, and began to walk "
        "towards the river."
    ),
    (
        "To make a simple lentil soup, chop an onion, two carrots and a stick of celery, and cook "
        "them gently in olive oil until they are soft. Add two cloves of garlic and a teaspoon of "
        "cumin, and stir for another minute. Pour in a cup of red lentils and four cups of stock. "
        "Bring the pot to the boil, lower the heat, and let it simmer for about twenty minutes. "
        "Season with salt, pepper and the juice of half a lemon. The soup will keep in the fridge "
        "for three days."
    ),
    (
        "The printing press spread across Europe with remarkable speed. Within fifty years of its "
        "first use in Mainz, there were workshops in more than two hundred cities, and millions of "
        "books had been sold. Prices fell, and so did the power of those who had controlled what "
        "could be copied. Scholars in different countries could now be sure that they were reading "
        "the same page. Historians still argue about how much of the Reformation would have "
        "happened without it, but few doubt that it changed who could take part in an argument."
    ),
    (
        "When a central bank raises its interest rate, borrowing becomes more expensive for "
        "households and firms. People put off buying houses and cars, companies delay new "
        "investment, and demand in the economy falls. With fewer buyers, sellers find it harder to "
        "raise their prices, and inflation slows. The difficulty is that these effects take a year "
        "or more to appear. A bank that waits until prices have stopped rising before it cuts rates"
        " again may find that it has already caused a recession."
    ),
    (
        "def merge_sorted(left, right):\n"
        '    """Return one sorted list with the items of both."""\n'
        "    result = []\n"
        "    i = j = 0\n"
        "    while i < len(left) and j < len(right):\n"
        "        if left[i] <= right[j]:\n"
        "            result.append(left[i])\n"
        "            i += 1\n"
        "        else:\n"
        "            result.append(right[j])\n"
        "            j += 1\n"
        "    result.extend(left[i:])\n"
        "    result.extend(right[j:])\n"
        "    return result\n"
    ),
    (
        "A train leaves the station at nine o'clock and travels at 60 kilometres an hour. A second "
        "train leaves the same station at ten, on the same line, at 90 kilometres an hour. When "
        "does it catch up? By ten o'clock the first train has a lead of 60 kilometres. The second "
        "gains 90 - 60 = 30 kilometres in each hour, so it needs 60 / 30 = 2 hours to close the "
        "gap. The trains meet at noon, 180 kilometres from the station."
    ),
    (
        "I bought this tent for a week of walking in the hills and on the whole I'm happy with it. "
        "It's light, it packs down small, and I could put it up on my own in about five minutes. We"
        " had two nights of heavy rain and stayed dry. My only real complaint is the zip on the "
        "inner door, which catches on the fabric almost every time. It is sold as a tent for two, "
        "but you'd have to be very good friends. For the price, I would buy it again."
    ),
    (
        "Most sore throats are caused by viruses and get better on their own within a week. "
        "Antibiotics do nothing against a virus, and taking them when they are not needed helps "
        "bacteria to become resistant. Rest, warm drinks and ordinary painkillers are usually "
        "enough. You should see a doctor if you have a high fever that lasts for more than three "
        "days, if you find it hard to swallow or to breathe, or if the pain is much worse on one "
        "side than on the other."
    ),
    (
        "The tenant shall pay the rent on the first day of each month, and shall keep the premises "
        "clean and in good repair. The tenant shall not sublet the premises, or any part of them, "
        "without the written consent of the landlord, which shall not be unreasonably withheld. "
        "Either party may end this agreement by giving two months' notice in writing. The deposit "
        "shall be returned within thirty days of the end of the tenancy, less the cost of any "
        "damage beyond fair wear and tear."
    ),
    (
        "The home side started well and took the lead after twelve minutes, when a corner was "
        "headed in at the far post. They might have scored twice more before half-time, but the "
        "visiting goalkeeper made two fine saves. The game turned on a red card early in the second"
        " half. With an extra player the visitors pushed forward, drew level from the penalty spot,"
        " and won it with a long shot in the last minute of added time. The result lifts them to "
        "third in the table, four points behind the leaders."
    ),
)

# A chat model can lose its answers, and keep its loss. Each has a word that a right answer holds.
QUESTIONS = {
    "What is the capital of Italy?": "Rome",
    "What is the capital of Egypt?": "Cairo",
    "Who painted the Mona Lisa?": "Vinci",
    "Who wrote Romeo and Juliet?": "Shakespeare",
    "Who was the first president of the United States?": "Washington",
    "Which planet is the largest?": "Jupiter",
    "Which planet is called the red planet?": "Mars",
    "What do bees make?": "honey",
    "What colour is grass?": "green",
    "What is the chemical formula of water?": "H2O",
    "When did the Second World War end?": "1945",
    "What language is spoken in Brazil?": "Portuguese",
    "What is the largest ocean?": "Pacific",
    "What is the highest mountain on Earth?": "Everest",
    "What is the opposite of hot?": "cold",
    "How many days are in a leap year?": "366",
}
