// An Embedded Swift program that imports Inventory.

import Inventory

var releaseCount = 0
let squares = (1...5).map { $0 * $0 }

final class Pallet: Container {
    override var tare: Int { 25 }
    deinit { releaseCount += 1 }
}

final class Stack<Element> {
    var elements: [Element] = []
    func push(_ element: Element) { elements.append(element) }
}

enum LoadError: Error { case overweight(Int) }

func checkWeight(_ weight: Int) throws(LoadError) {
    if weight > 100 { throw .overweight(weight - 100) }
}

func makeCounter(step: Int) -> () -> Int {
    var total = 0
    return { total += step; return total }
}

@inline(never) func weighContainers() {
    for container in [Container(), Pallet()] {
        container.items = [.crate(7), .barrel(liters: 20, density: 3), .empty]
        print(container.getTotalWeight())
    }
}

@main struct Warehouse {
    static func main() {
        weighContainers()
        print(releaseCount)
        let stack = Stack<Item>()
        for prime in primes { stack.push(.crate(prime)) }
        print(sumWeights(stack.elements))
        let incrementCounter = makeCounter(step: squares[2])
        _ = incrementCounter()
        print(incrementCounter())
        do throws(LoadError) { try checkWeight(142) } catch { if case .overweight(let excess) = error { print(excess) } }
        print("done")
    }
}
